"""Draft heads for speculative decoding: EAGLE-3 and MTP."""
