"""Updates in a colocated fleet whose workers have different numbers of ranks."""

from tests.support.cluster import Cluster
from tests.support.models import tiny_model
from tests.support.reference import Reference
from tests.updates.trainer import Trainer, post, tensors_of, upload


def test_every_rank_takes_its_part_from_each_source():
    folders = [tiny_model(seed=seed) for seed in range(3)]
    with Cluster(folders[0]) as cluster:
        split, whole = cluster.add_decode(tp_size=2), cluster.add_decode()
        router = cluster.add_router(policy="round-robin")
        for node in cluster.nodes:
            node.start()
        cases = {folder: Reference(folder).cases([30, 70], 8) for folder in folders}
        cluster.wait_ready()

        def assert_serves(folder):
            before = [worker.stats()["steps"] for worker in (split, whole)]
            cluster.client.assert_right(cases[folder], at_once=1)
            assert all(w.stats()["steps"] > n for w, n in zip((split, whole), before, strict=True))

        assert_serves(folders[0])
        post(router, "/update_weights_from_disk", model_path=str(folders[1]))
        assert_serves(folders[1])
        upload(router, tensors_of(folders[2]))
        assert_serves(folders[2])
        trainer = Trainer(router, 3, "ranks")
        trainer.send(tensors_of(folders[0]))
        trainer.close()
        assert_serves(folders[0])
