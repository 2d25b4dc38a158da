"""One optimizer step on any library's arrays: keywords, binding, totals, and the state that it keeps."""
