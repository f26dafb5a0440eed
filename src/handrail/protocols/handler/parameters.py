"""The `parameters` of a handler's payload."""

from dataclasses import replace
from typing import Any

from handrail.core.prompt import Chat, Text
from handrail.core.request import Request
from handrail.core.validation import Labels, Positive
from handrail.protocols import tgi
from handrail.protocols.api import TemplateArguments
from handrail.protocols.base import (
    String,
)


class HandlerParameters(tgi.Parameters):
    """TGI's parameters, plus candidate labels, a system prompt, arguments for the template and a count of replies."""

    candidate_labels: Labels | None = None
    num_return_sequences: Positive = 1
    system_prompt: String | None = None
    chat_template_kwargs: TemplateArguments | None = None

    @property
    def free_text(self) -> bool:
        """Return whether the caller's parameters replace the `grammar` and `candidate_labels` of the settings.

        Even a grammar of type `text` or an empty list of labels replaces them.
        """
        return self.grammar is not None or self.candidate_labels is not None

    def to_request(self, prompt: Text | Chat, **options: Any) -> Request:
        if self.system_prompt is not None or self.chat_template_kwargs:
            arguments = self.chat_template_kwargs or {}
            prompt = replace(prompt, system_prompt=self.system_prompt, template_arguments=arguments)
        return Request(
            prompt,
            self.params,
            self.to_grammar(),
            self.num_return_sequences,
            cache_salt=self.cache_salt,
            adapter_id=self.adapter_id,
            candidate_labels=self.candidate_labels or (),
            free_text=self.free_text,
            **options,
        )


PARAMETER_NAMES = HandlerParameters.known_names()
NO_PARAMETERS = HandlerParameters.model_validate({})
