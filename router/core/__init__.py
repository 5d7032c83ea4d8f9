"""The router's decisions: events and the time go in, and actions come out. No I/O is done here."""
