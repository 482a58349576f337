"""The methods that judge a log or repair a model, ours and the published ones alike."""
