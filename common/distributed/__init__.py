"""What joins the ranks of one worker: their rendezvous, their links and their collectives."""
