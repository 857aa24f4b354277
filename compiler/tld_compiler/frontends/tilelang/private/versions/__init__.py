"""All that differs among the versions of TileLang. Each difference is probed for by itself."""
