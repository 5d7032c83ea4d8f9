"""The routes with which an operator changes the fleet."""
