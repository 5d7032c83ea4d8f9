"""The routes of SGLang's own API, so that its users' scripts move over."""
