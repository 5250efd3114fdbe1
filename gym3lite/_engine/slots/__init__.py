"""A slot runs one env of a shard, and writes what it returns into its rows of the batch."""
