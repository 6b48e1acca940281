"""The requests and results that the coordinator and the sites share."""
