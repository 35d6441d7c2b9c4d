"""The chat templates of the tokenizers that bring none of their own."""

from string import Template

# A system turn and a search result are bare text. A turn that ends in a search request stays open.
LAYOUT = Template("""\
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {{- '$user' + message.content$gap -}}
  {%- elif message.role == 'assistant' -%}
    {{- '$assistant' -}}
    {%- if message.reasoning_content -%}{{- '<think>' + message.reasoning_content + '</think>' -}}{%- endif -%}
    {{- message.content -}}
    {%- if not message.content.endswith('<search_end>') -%}{{- eos_token -}}{%- endif -%}
  {%- else -%}
    {{- message.content$gap -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '$assistant' -}}{%- endif -%}
""")
NATIVE_TEMPLATE = LAYOUT.substitute(user="<user>", assistant="<ai>", gap="")
# For imported models that have no chat tokens.
PLAIN_TEMPLATE = LAYOUT.substitute(user=r"### Instruction:\n", assistant=r"### Response:\n", gap=r" + '\n\n'")
