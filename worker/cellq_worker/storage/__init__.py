"""The bucket and what is kept in it: its layout, catalogs, seeds, and the replicas that Litestream writes."""
