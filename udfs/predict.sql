-- `row` is a table alias or a struct.

-- For cast_to_type only: a struct with the one field of __tree_predict's result that is cheapest to cast, in the type of
-- the model's prediction column. The outer column stands in for a missing one.
CREATE OR REPLACE TEMP MACRO __tree_select_prediction(__tree_model) AS (
    SELECT (
        WITH __tree_dotted_name AS NOT MATERIALIZED (FROM __tree_read_dotted_name(__tree_model))
        SELECT struct_extract(
            {'text': {'text': prediction}, 'integer': {'integer': prediction}, 'double': {'double': prediction}},
            system.main.__tree_choose_field(typeof(prediction))
        )
        FROM query_table(__tree_choose_reader(__tree_model))
    )
    FROM (SELECT '' AS prediction)
);

-- The prediction, in the type of the model's prediction column.
CREATE OR REPLACE TEMP MACRO predict(model, "row") AS
struct_extract_at(
    cast_to_type(system.main.__tree_predict(__tree_load_model('predict', model), "row"), __tree_select_prediction(model)),
    1
);

-- A map from each label to its probability, or the probability of one label.
CREATE OR REPLACE TEMP MACRO predict_proba
(model, "row") AS system.main.__tree_predict_probabilities(__tree_load_model('predict_proba', model), "row"),
(model, "row", label) AS
system.main.__tree_predict_probability(__tree_load_model('predict_proba', model), "row", label::VARCHAR);

-- A struct of the lower and the upper bound, between which the target lies for that fraction of new rows.
CREATE OR REPLACE TEMP MACRO predict_interval(model, "row", coverage := 0.8) AS
system.main.__tree_predict_interval(
    __tree_load_model('predict_interval', model), "row", if(coverage IS NULL, 0.8, try_cast(coverage AS DOUBLE))
);

-- The row's leaf and rule, and each feature's contribution to the baseline. A NULL label means the predicted class.
CREATE OR REPLACE TEMP MACRO predict_explain(model, "row", label := NULL, method := NULL, top_k := NULL) AS
system.main.__tree_explain(
    __tree_load_model('predict_explain', model), "row", label::VARCHAR, method::VARCHAR, top_k::VARCHAR
);
