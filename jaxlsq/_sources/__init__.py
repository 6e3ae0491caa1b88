"""Where rows come from: dense arrays, shards, groups, windows and summaries."""
