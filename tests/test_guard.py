def test_the_guard_refuses_any_address_but_loopback(project, tmp_path):
    # Only the event that comes before a connection is raised; no socket is opened.
    announce = "import sys; sys.audit('socket.connect', None, (sys.argv[1], 80))"
    log = tmp_path / "refused"
    project.call("python", "-c", announce, "127.0.0.1", GUARD_LOG=log)
    assert not log.exists()
    project.call("python", "-c", announce, "example.invalid", status=1, GUARD_LOG=log)
    assert "example.invalid" in log.read_text()
