"""One secure sum over the network, without training: one call for the coordinator and one for each site."""
