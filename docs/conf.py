project = "jaxlens"
copyright = "2027, The jaxlens developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
# The docstrings give the shapes, more readably than the annotations do.
autodoc_typehints = "none"
napoleon_use_ivar = True
myst_heading_anchors = 3
default_role = "code"
