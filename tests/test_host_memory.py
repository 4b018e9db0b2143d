import pytest

from torchlens import host_memory

GIB = 2**30


@pytest.mark.parametrize(
    ("line", "folder", "cap", "used"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_workers_share_the_cap_of_their_job(tmp_path, monkeypatch, line, folder, cap, used):
    def free(workers, limit, taken):
        files = {
            "self/status": f"VmRSS: {2**20} kB",
            "self/cgroup": f"3:cpu:/\n{line}",
            "meminfo": f"MemTotal: {100 * 2**20} kB\nMemAvailable: {80 * 2**20} kB",
            f"{folder}/{cap}": f"{limit}\n",
            f"{folder}/memory.stat": f"{used} {taken * GIB}\nfile {9 * GIB}\n",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setenv(host_memory.WORKERS, str(workers))
        return host_memory.free_on_host() / GIB

    monkeypatch.setattr(host_memory, "PROC", tmp_path)
    monkeypatch.setattr(host_memory, "GROUPS", tmp_path)
    assert [free(1, 20 * GIB, 1), free(4, 20 * GIB, 4), free(4, 20 * GIB, 18)] == [19, 4, 2]
    assert free("", 20 * GIB, 15) == 5  # other processes of the job, such as shards
    assert [free(1, "max", 1), free(4, "max", 4)] == [80, 24]
