"""What decoder layers are made of."""
