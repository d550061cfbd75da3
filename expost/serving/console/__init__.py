"""The web console for reviewers: the queue, the overview and the what-if page."""
