import asyncio
import contextlib

import grpc

from unmoor.serve.listeners import GrpcListener, bind


def test_a_call_that_ends_after_the_server_leaves_no_warning(caplog):
    async def stop_during_a_call():
        entered, stopped, handlers = asyncio.Event(), asyncio.Event(), []

        async def linger(messages, context):
            handlers.append(asyncio.current_task())
            entered.set()
            while not stopped.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await stopped.wait()

        service = grpc.method_handlers_generic_handler("s", {"m": grpc.stream_stream_rpc_method_handler(linger)})
        listener = GrpcListener([service], bind("127.0.0.1", 0, "gRPC"), None)
        await listener.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{listener.port}") as channel:
            call = channel.stream_stream("/s/m")()
            await entered.wait()
            await listener.abort()
            stopped.set()
            await asyncio.wait(handlers)
            assert await call.code() != grpc.StatusCode.OK

    asyncio.run(stop_during_a_call())
    assert not caplog.messages
