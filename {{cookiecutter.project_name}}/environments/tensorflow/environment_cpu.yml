{% import "pins.jinja" as pins with context -%}
{{ pins.conda_file("tensorflow", gpu=false) }}
