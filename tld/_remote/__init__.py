"""The team cache's entries and back ends. Only its helper process imports a back end."""
