"""The daemon watches files, schedules builds and keeps the store. It never imports a compiler."""
