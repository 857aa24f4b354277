"""Has the team cache's entry format and back ends. Only its helper process imports a back end."""
