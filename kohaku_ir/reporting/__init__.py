"""A run on the machine, told as a table, a web page or a trace."""
