"""This package has the team cache's entry format, and back ends that only its helper imports."""
