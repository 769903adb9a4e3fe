from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

from cellq_worker.storage.directory import DirectoryBucket


def test_an_object_that_many_replace_at_once_is_always_there_and_whole(tmp_path):
    bucket, bodies = DirectoryBucket(tmp_path), [b"%d" % writer * 100 for writer in range(8)]

    def replace_and_read(body):
        for _ in range(100):
            bucket.put("seeds/part", BytesIO(body))
            assert b"".join(bucket.read("seeds/part")) in bodies

    with ThreadPoolExecutor(len(bodies)) as pool:
        list(pool.map(replace_and_read, bodies))
    assert bucket.objects("seeds/") == ["seeds/part"]
