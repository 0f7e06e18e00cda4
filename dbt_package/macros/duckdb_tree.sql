{# No macro calls another. The call would need the package's prefix, and fail in a project that has a copy of this file. #}

{# A ref or source as a name for the tree functions. A bare ref becomes a subquery under --empty and --sample. #}
{% macro tree_table(relation) %}
    {% set name = relation.render() %}
    {# An external_location can be a function call, so a view on the running node's connection gives it a name. #}
    {% if relation.external %}
        {% set name = 'tree_source_' ~ local_md5(name) %}
        {% if execute and flags.WHICH not in ('compile', 'generate') %}
            {% do run_query('create or replace temp view ' ~ name ~ ' as select * from ' ~ relation.render()) %}
        {% endif %}
    {% endif %}
    {{ return("'" ~ name | replace("'", "''") ~ "'") }}
{% endmacro %}


{# Append to a training or report query. Under --empty there are no rows to train on, so only the schema is created. #}
{% macro tree_skip_if_empty() -%}
    {{ 'limit 0' if flags.EMPTY }}
{%- endmacro %}


{# In an incremental model, whether its table contains a tree to update. A run under --empty leaves it empty. #}
{% macro tree_can_update() %}
    {{ return(is_incremental() and run_query('select 1 from ' ~ this.render() ~ ' limit 1') | length > 0) }}
{% endmacro %}


{# A hash of a trained model, which changes only when the model does. #}
{% macro tree_model_id(model) -%}
    (select any_value(info ->> 'model_id') from {{ model.render() }})
{%- endmacro %}


{# A model as a SQL expression that needs no plugin: its prediction or, with a label, that label's probability. #}
{% macro tree_sql(model, label=none) %}
    {% if not execute %}
        {{ return('null') }}
    {% endif %}
    {# A missing model fails run, build and retry. Other commands, such as compile, must work before it is built. #}
    {% set nodes = 'select * from ' ~ model.render() %}
    {% set is_required = flags.WHICH in ('run', 'build', 'retry') %}
    {% if flags.EMPTY or not (is_required or load_relation(model) and run_query(nodes ~ ' limit 1') | length) %}
        {% set null_prediction = 'cast_to_type(null, (select prediction from ' ~ model.render() ~ ' limit 0))' %}
        {{ return(null_prediction if label is none else 'null::double') }}
    {% endif %}
    {% set text = label | lower if label is boolean else label | string %}
    {% set literal = 'null' if label is none else "'" ~ text | replace("'", "''") ~ "'" %}
    {{ return(run_query('with tree_nodes as (' ~ nodes ~ ") select tree_sql('tree_nodes', " ~ literal ~ ')').rows[0][0]) }}
{% endmacro %}


{# Fails unless a metric of tree_evaluate is within bounds on the rows that satisfy `held_out`. NULL also fails. #}
{% test tree_metric(model, rows, metric, held_out='true', at_least=none, at_most=none) %}
    {% if at_least is none and at_most is none %}
        {{ exceptions.raise_compiler_error('tree_metric: at_least or at_most is required; both are none.') }}
    {% endif %}
    {% set column = adapter.quote(metric) %}
    with tree_nodes as (select * from {{ model.render() }}),
    held_out_rows as (select * from {{ rows }} where {{ held_out }})
    select {{ column }}
    from tree_evaluate('tree_nodes', 'held_out_rows')
    where {{ column }} is null
        {% if at_least is not none %} or {{ column }} < {{ at_least }} {% endif %}
        {% if at_most is not none %} or {{ column }} > {{ at_most }} {% endif %}
    {{ 'limit 0' if flags.EMPTY }}
{% endtest %}


{# Fails unless the intervals contain `target` for `coverage` of the `held_out` rows, to within `tolerance`. #}
{% test tree_interval_coverage(model, rows, target, held_out='true', coverage=0.8, tolerance=0.05) %}
    {% set column = 'held_out_rows.' ~ adapter.quote(target) %}
    with tree_nodes as (select * from {{ model.render() }}),
    held_out_rows as (select * from {{ rows }} where {{ held_out }}),
    intervals as (
        select {{ column }} as actual, predict_interval('tree_nodes', held_out_rows, {{ coverage }}) as bounds
        from held_out_rows
    )
    select avg((actual between bounds.lower and bounds.upper)::int) as interval_coverage
    from intervals
    having interval_coverage is null or abs(interval_coverage - {{ coverage }}) > {{ tolerance }}
    {{ 'limit 0' if flags.EMPTY }}
{% endtest %}


{# Fails for each feature whose `metric` of tree_detect_drift exceeds `at_most`, on the rows that satisfy `recent`. #}
{# `exclude` lists the columns that are expected to drift. #}
{% test tree_drift(model, rows, recent='true', metric='psi', at_most=0.25, exclude=[]) %}
    with tree_nodes as (select * from {{ model.render() }}),
    recent_rows as (select * from {{ rows }} where {{ recent }})
    select *
    from tree_detect_drift('tree_nodes', 'recent_rows', exclude := [
        {%- for name in exclude %}'{{ dbt.escape_single_quotes(name) }}', {% endfor -%}
    ])
    where {{ adapter.quote(metric) }} > {{ at_most }}
    {{ 'limit 0' if flags.EMPTY }}
{% endtest %}


{# Fails for each row that satisfies `recent` and has an anomaly score above `at_most`, with the columns that cause it. #}
{% test tree_anomalies(model, rows, recent='true', at_most=0.85) %}
    with tree_nodes as (select * from {{ model.render() }}),
    recent_rows as (select * from {{ rows }} where {{ recent }}),
    {# Materialized, so that only the failing rows are explained. #}
    unusual_rows as materialized (
        select recent_rows as tree_row, predict('tree_nodes', recent_rows) as tree_score
        from recent_rows
        where tree_score > {{ at_most }}
    )
    select tree_row.*, tree_score as anomaly_score, [
        entry.key for entry in map_entries(predict_explain('tree_nodes', tree_row).contributions) if entry.value > 0
    ][:3] as anomaly_reasons
    from unusual_rows
    order by tree_score desc
    {{ 'limit 0' if flags.EMPTY }}
{% endtest %}
