{% import "pins.jinja" as pins with context -%}
{{ pins.conda_file("pytorch", gpu=true) }}
