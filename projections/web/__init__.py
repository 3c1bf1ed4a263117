"""The web pages: the viewer, which `kernel view` serves, and the report page."""
