"""The daemon: watcher, build graph, scheduler and store. It never imports a compiler."""
