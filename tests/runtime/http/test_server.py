import socket
from concurrent.futures import ThreadPoolExecutor

from runtime.http.server import Server, listen
from runtime.http.settings import Settings
from runtime.http.workers import EngineService
from tests.support.replies import until


def test_connections_send_replies_without_waiting_for_an_acknowledgement():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_a_port_can_be_taken_again_as_soon_as_its_server_has_gone():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(address := listener.getsockname()):
        listener.accept()[0].close()  # The side that closes first holds the port in TIME_WAIT.
    with listen(*address) as listener:
        assert listener.getsockname() == address


def test_a_connection_that_is_accepted_as_the_server_stops_is_answered_and_not_reset(qwen_engine, monkeypatch):
    monkeypatch.setattr("runtime.http.server._FIRST_REQUEST_SECONDS", 60)
    server = Server.of(EngineService.alone(qwen_engine._frontend, Settings()))
    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as thread:
        with socket.create_connection(listener.getsockname(), 60) as client:
            stopped = thread.submit(server.run, [listener])
            until(lambda: server.started and server.server_state.connections)
            server.should_exit = True
            until(lambda: not server.servers[0].is_serving())
            client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert client.recv(4096).startswith(b"HTTP/1.1 503")
        stopped.result()
