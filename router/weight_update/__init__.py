"""The routes that change the weights of a running fleet, with the names and fields of SGLang."""
