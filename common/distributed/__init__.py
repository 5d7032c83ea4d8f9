"""What joins the processes of one worker: their links, their collectives and their pace."""
