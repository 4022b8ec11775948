"""`agentflow ui`: a local page on a store. The page is in `static/`, and polls the JSON that `app` serves."""
