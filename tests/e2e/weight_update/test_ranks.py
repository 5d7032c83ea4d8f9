"""Updates in a colocated fleet whose workers have different numbers of ranks."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.e2e.weight_update.trainer import Trainer, post, tensors_of, upload
from tests.support.cluster import Cluster, wait_until
from tests.support.models import tiny_model
from tests.support.reference import Reference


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

        # Alone, the worker of two ranks makes the trial itself, between the steps of a stream.
        whole.kill()
        post(router, "/update_weights_from_disk", model_path=str(folders[1]))
        bad = tensors_of(folders[2])
        bad["model.norm.weight"] = torch.full_like(bad["model.norm.weight"], 3e38)
        long = Reference(folders[1]).cases([30], 200)
        with ThreadPoolExecutor(1) as pool:
            stream = pool.submit(cluster.client.assert_right, long)
            wait_until(lambda: split.stats()["requests_active"] or stream.done(), "the stream")
            assert "not numbers" in upload(router, bad, 400)["message"]
            stream.result()
        split.restart()
        cluster.client.assert_right(cases[folders[1]])
