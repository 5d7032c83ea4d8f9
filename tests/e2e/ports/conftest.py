from tests.chaos.network import inside

collect_ignore_glob = ["test_namespaces.py"] if inside() else ["inside/*"]
