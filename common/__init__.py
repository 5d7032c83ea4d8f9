"""What more than one kind of process needs, one subpackage for each job."""
