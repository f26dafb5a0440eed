"""The class through which Hugging Face Inference Endpoints, and plain Python, use a model."""

import logging
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, ClassVar, Self

from handrail.bulk.result import Parsed, Result
from handrail.core.errors import LoadError, OutdatedError
from handrail.core.garbage import without_collections
from handrail.handler.awaiting import iterate_on_thread, run_on_thread
from handrail.protocols.hook_request import HookRequest
from handrail.server.hosts import join_host, report_health
from handrail.service.call import Call, answer_payload
from handrail.service.hooks.methods import HOOKS, find_hooks
from handrail.service.prepared import PreparedRequest

if TYPE_CHECKING:
    from handrail.service.interface import Service

_MapArguments = tuple[
    Iterable[Any], str | None, str | None, object, str | os.PathLike[str] | None, int, bool | None, Mapping[str, Any]
]

logger = logging.getLogger(__name__)


class EndpointHandler:
    """Serves the model at `path`, a folder or a Hub id. Calls from many threads share batches.

    Bad input raises InputError, a ValueError. A model that cannot be served raises LoadError. A subclass may define
    hooks, which run on every route and from many threads. A ValueError in `preprocess` is the caller's fault.
    """

    # The parts of a reply that are still sent although `postprocess` cannot filter them: "tokens", "reasoning",
    # "tool_calls" or "labels".
    unfiltered: ClassVar[Collection[str]] = ()
    # If a subclass overrides `__call__`, the routes that would bypass it are closed, except those listed here. `*` is a
    # wildcard.
    open_routes: ClassVar[Collection[str]] = ()

    # `HandlerFile` sets this loader before the constructor runs. It cannot be an argument, because a subclass chooses
    # its own constructor's arguments.
    _load_for_command: Callable[[str, Mapping[str, Any]], "Service"] | None = None

    def __init__(self, path: str | os.PathLike[str] = "", **settings: Any) -> None:
        self._service = service = (self._load_for_command or _load)(os.fspath(path), settings)
        cleanup = ExitStack()
        cleanup.callback(service.close)
        self._close = weakref.finalize(self, cleanup.close)
        try:
            hooks = find_hooks(self, EndpointHandler)
            # The hooks refer to the handler, and so keep it alive for a command, which holds only the service.
            if not hooks.is_empty or self._load_for_command:
                from handrail.service.hooks.service import HookedService

                self._service = HookedService(service, hooks, cleanup)
            if self._load_for_command:
                return
            join_host(self, self._service)
        except BaseException:
            self._close()
            raise
        logger.info("Ready, on the runner %s.", self._service.info.runner)

    def __call__(self, payload: Mapping[str, Any]) -> Any:
        """Answer a payload such as `{"inputs": ..., "parameters": {...}}`.

        The result is a list with one reply for each input, in order, unless the settings give it another shape.
        """
        return answer_payload(self._service, payload)

    def stream(self, payload: Mapping[str, Any]) -> Generator[str, None, None]:
        """Yield the `generated_text` for one input in pieces, as it is generated.

        Closing or dropping the generator cancels the request.
        """
        [prepared] = self._service.prepare(Call(self._service, payload, stream=True).parse())
        return self._texts(prepared)

    def map(
        self,
        rows: Iterable[Any],
        *,
        column: str | None = None,
        template: str | None = None,
        schema: type[Parsed] | Mapping[str, Any] | None = None,
        image_root: str | os.PathLike[str] | None = None,
        seed: int = 0,
        progress: bool | None = None,
        **parameters: Any,
    ) -> list[Result[Parsed]]:
        """Answer any number of rows, and return a result for each, in order. A bad row fails alone.

        `rows` is an iterable of strings, chats or dicts of columns, or a DataFrame or a Dataset. They are read as
        `handrail batch` reads a file, and `column`, `template`, `image_root` and `seed` are that command's flags.
        `schema` is a pydantic class or a JSON Schema, which each reply follows and is parsed by. `progress` turns the
        bar on or off. `parameters`, such as `max_new_tokens` or `tools`, apply to the rows that do not set their own.
        """
        return list(_results(self, rows, column, template, schema, image_root, seed, progress, parameters))

    def imap(
        self,
        rows: Iterable[Any],
        *,
        column: str | None = None,
        template: str | None = None,
        schema: type[Parsed] | Mapping[str, Any] | None = None,
        image_root: str | os.PathLike[str] | None = None,
        seed: int = 0,
        progress: bool | None = None,
        **parameters: Any,
    ) -> Generator[Result[Parsed], None, None]:
        """Yield the results of `map` one by one, in bounded memory. Closing or dropping this cancels the rest."""
        return _results(self, rows, column, template, schema, image_root, seed, progress, parameters)

    async def amap(
        self,
        rows: Iterable[Any],
        *,
        column: str | None = None,
        template: str | None = None,
        schema: type[Parsed] | Mapping[str, Any] | None = None,
        image_root: str | os.PathLike[str] | None = None,
        seed: int = 0,
        progress: bool | None = None,
        **parameters: Any,
    ) -> list[Result[Parsed]]:
        """Do as `map` does without blocking the event loop. Cancelling the task cancels the unfinished rows."""
        return await run_on_thread(
            lambda: list(_results(self, rows, column, template, schema, image_root, seed, progress, parameters))
        )

    def aimap(
        self,
        rows: Iterable[Any],
        *,
        column: str | None = None,
        template: str | None = None,
        schema: type[Parsed] | Mapping[str, Any] | None = None,
        image_root: str | os.PathLike[str] | None = None,
        seed: int = 0,
        progress: bool | None = None,
        **parameters: Any,
    ) -> AsyncGenerator[Result[Parsed], None]:
        """Do as `imap` does, for `async for`. Cancelling the task or closing this cancels the unfinished rows."""
        return iterate_on_thread(
            lambda: _results(self, rows, column, template, schema, image_root, seed, progress, parameters)
        )

    async def acall(self, payload: Mapping[str, Any]) -> Any:
        """Call the handler without blocking the event loop. Cancelling the task cancels the request."""
        return await run_on_thread(lambda: self(payload))

    def astream(self, payload: Mapping[str, Any]) -> AsyncGenerator[str, None]:
        """Do as `stream` does, for `async for`. Cancelling the task or closing this cancels the request."""
        return iterate_on_thread(lambda: self.stream(payload))

    def load_adapter(self, name: str, path: str | os.PathLike[str]) -> None:
        """Load an adapter from a folder or a Hub id, and serve it under `name`.

        Running requests finish with the version that they started with. If the load fails, any earlier version stays in
        service.
        """
        self._service.check_health()
        self._service.load_adapter(name, os.fspath(path))

    def unload_adapter(self, name: str) -> None:
        """Stop serving the adapter `name`. Its memory is freed once its running requests have ended."""
        self._service.unload_adapter(name)

    def preprocess(self, request: HookRequest) -> HookRequest:
        """Override this hook to change a request before it becomes a prompt, or to refuse it with a ValueError."""
        return request

    def postprocess(self, request: HookRequest, text: str) -> Any:
        """Override this hook to change the text of a whole reply.

        A result that is not a string is sent as JSON text. A streamed reply is held back and then sent as one piece,
        unless `postprocess_stream` is overridden too.
        """
        return text

    def postprocess_stream(self, request: HookRequest, pieces: Iterator[str]) -> Iterable[str]:
        """Override this hook with a generator to change a streamed reply piece by piece, in place of `postprocess`."""
        return pieces

    def redact_capture(self, record: dict[str, Any]) -> dict[str, Any] | None:
        """Override this hook to change each record before a server captures it, or return None to drop the record.

        It gets feedback too. It runs on the thread that writes the records, and a record on which it raises is dropped.
        """
        return record

    def close(self) -> None:
        """Free the model and its threads. Calls in progress fail."""
        self._close()

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse to set a hook after the model has loaded.

        Such a hook would never run, so the text that it was meant to filter would reach callers.
        """
        if name in (*HOOKS, "unfiltered", "open_routes") and "_close" in vars(self):
            raise LoadError(
                f"The handler sets {name} after the model has loaded, which has no effect. Define it in the class. "
                "If it is a helper of your own, rename it."
            )
        super().__setattr__(name, value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _texts(self, prepared: PreparedRequest) -> Generator[str, None, None]:
        if prepared.echo:
            yield prepared.echo
        with closing(self._service.outputs([prepared])) as outputs:
            yield from (output.text for output in outputs if output.text)


def _results(handler: EndpointHandler, *arguments: *_MapArguments) -> Generator[Result[Any], None, None]:
    """Return the generator behind `map` and its other forms. It is no method, so no subclass's name can clash."""
    from handrail.bulk.iterables import answer_objects  # imported here to keep `import handrail` fast

    def keeping(_: EndpointHandler, results: Iterator[Result[Any]]) -> Generator[Result[Any], None, None]:
        yield from results  # a handler that nothing refers to is closed

    return keeping(handler, answer_objects(handler._service, *arguments))


def _load(path: str, settings: Mapping[str, Any]) -> "Service":
    """Load the model in this process, or in a worker process if the installed libraries are too old for it.

    Only a bundle can start a worker, for which it installs newer libraries.
    """
    with without_collections():
        from handrail.service.assembly import load_service  # imported here to keep `import handrail` fast

    try:
        return load_service(path, settings)
    except OutdatedError as error:
        from handrail.service.worker import libraries
        from handrail.service.worker.remote import RemoteService

        if not libraries.can_upgrade():
            raise
        logger.warning("Starting a worker with transformers %s. Here: %s", libraries.TRANSFORMERS, error)
    service = RemoteService(path, settings, libraries.install())
    report_health(service)
    return service
