"""The tools with which a model, an outside agent or a chat works on a site."""
