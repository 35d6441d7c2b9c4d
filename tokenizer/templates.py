"""The chat templates of the tokenizers that bring none of their own."""

# A system turn and a search result are bare text. A turn that ends in a search request stays open.
NATIVE_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {{- '<user>' + message.content -}}
  {%- elif message.role == 'assistant' -%}
    {{- '<ai>' -}}
    {%- if message.reasoning_content -%}{{- '<think>' + message.reasoning_content + '</think>' -}}{%- endif -%}
    {{- message.content -}}
    {%- if not message.content.endswith('<search_end>') -%}{{- eos_token -}}{%- endif -%}
  {%- else -%}
    {{- message.content -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<ai>' -}}{%- endif -%}
"""

# For imported models that bring no template, and have no chat tokens.
PLAIN_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}
    {{- '### Instruction:\\n' + message.content + '\\n\\n' -}}
  {%- elif message.role == 'assistant' -%}
    {{- '### Response:\\n' -}}
    {%- if message.reasoning_content -%}{{- '<think>' + message.reasoning_content + '</think>' -}}{%- endif -%}
    {{- message.content -}}
    {%- if not message.content.endswith('<search_end>') -%}{{- eos_token -}}{%- endif -%}
  {%- else -%}
    {{- message.content + '\\n\\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '### Response:\\n' -}}{%- endif -%}
"""
