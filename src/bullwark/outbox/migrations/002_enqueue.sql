CREATE FUNCTION bullwark.refuse(reason text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_parameter_value USING MESSAGE = 'bullwark.enqueue: ' || reason;
END $$;

-- Seconds, or anything that reads as an interval, such as 90s or 5m.
CREATE FUNCTION bullwark.seconds(option text, duration text) RETURNS double precision LANGUAGE plpgsql STRICT AS $$
DECLARE
    seconds double precision;
BEGIN
    BEGIN
        seconds := extract(epoch FROM duration::interval);
    EXCEPTION WHEN data_exception THEN
        seconds := -1;
    END;
    IF seconds NOT BETWEEN 0 AND 100 * 365 * 86400.0 THEN
        PERFORM bullwark.refuse(format(
            '%s %L is not a duration from zero to 100 years; give seconds, or text such as 90s or 5m', option, duration));
    END IF;
    RETURN seconds;
END $$;

-- Inserts a job that its caller has checked. A repeated unique key gives the first job's id.
CREATE FUNCTION bullwark.add_job(
    task text, queue text, payload jsonb, payload_size integer, delay double precision, priority integer,
    unique_key text, max_attempts integer, backoff double precision, on_dead text, on_dead_queue text,
    parent_id uuid, trace text
) RETURNS uuid LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    due timestamptz := clock_timestamp() + make_interval(secs => delay);
    job_id uuid;
BEGIN
    -- The loop is for a first job that is pruned between the two statements.
    WHILE job_id IS NULL LOOP
        INSERT INTO bullwark.jobs (task, queue, payload, payload_size, scheduled_at, run_at, deferred, priority,
                                   unique_key, max_attempts, backoff, on_dead, on_dead_queue, parent_id, trace)
        VALUES (add_job.task, add_job.queue, add_job.payload, add_job.payload_size, due, due, delay > 0,
                add_job.priority, add_job.unique_key, add_job.max_attempts, add_job.backoff, add_job.on_dead,
                add_job.on_dead_queue, add_job.parent_id, add_job.trace)
        ON CONFLICT (task, unique_key) WHERE unique_key IS NOT NULL DO NOTHING
        RETURNING id INTO job_id;
        IF job_id IS NULL THEN
            SELECT id INTO job_id FROM bullwark.jobs WHERE task = add_job.task AND unique_key = add_job.unique_key;
        END IF;
    END LOOP;
    RETURN job_id;
END $$;

CREATE FUNCTION bullwark.refuse_inexact(payload jsonb) RETURNS void LANGUAGE plpgsql SET extra_float_digits = 1 AS $$
DECLARE
    inexact numeric;
BEGIN
    SELECT number::numeric INTO inexact
    FROM jsonb_path_query(payload, 'strict $.** ? (@.type() == "number")') AS number
    WHERE CASE WHEN abs(number::numeric) > 9007199254740991 THEN true
               ELSE number::numeric::float8::text::numeric <> number::numeric END
    LIMIT 1;
    IF FOUND THEN
        PERFORM bullwark.refuse(format('a worker would round the number %s; pass it as a string', left(inexact::text, 60)));
    END IF;
END $$;

CREATE FUNCTION bullwark.enqueue(
    task text, queue text, payload jsonb DEFAULT '{}', delay anycompatible DEFAULT NULL::text,
    priority integer DEFAULT 0, unique_key text DEFAULT NULL, attempts integer DEFAULT NULL, backoff text DEFAULT NULL
) RETURNS uuid LANGUAGE plpgsql AS $$
DECLARE
    size integer;
BEGIN
    task := btrim(task);
    queue := btrim(queue);
    payload := coalesce(payload, 'null');
    size := octet_length(payload::text);
    -- Lengths are tested apart, as {1,200} in a pattern costs more than the insert.
    IF task IS NULL OR length(task) NOT BETWEEN 1 AND 200 OR task ~ '[[:cntrl:]]' THEN
        PERFORM bullwark.refuse('task must be a name of 1 to 200 characters');
    ELSIF queue IS NULL OR length(queue) NOT BETWEEN 1 AND 200 OR queue ~ '[[:cntrl:]:]' THEN
        PERFORM bullwark.refuse('queue must be a name of 1 to 200 characters, without a colon');
    ELSIF priority NOT BETWEEN -1000000 AND 1000000 THEN
        PERFORM bullwark.refuse('priority must be from -1000000 to 1000000; lower runs first');
    ELSIF attempts NOT BETWEEN 1 AND 1000000 THEN
        PERFORM bullwark.refuse('attempts must be from 1 to 1000000');
    ELSIF octet_length(unique_key) NOT BETWEEN 1 AND 1000 THEN
        PERFORM bullwark.refuse('unique_key must be 1 to 1000 bytes; hash a longer one, or pass NULL for none');
    ELSIF size > 1048576 THEN
        PERFORM bullwark.refuse(format(
            'the payload is %s bytes, over the limit of 1048576; store the data elsewhere and pass its id', size));
    ELSIF payload @? 'strict $.**{65}' THEN
        PERFORM bullwark.refuse('the payload is nested more than 64 deep; flatten it');
    END IF;
    IF payload @? 'strict $.** ? (@.type() == "number") ? (@.floor() != @ || @.abs() > 9007199254740991)' THEN
        PERFORM bullwark.refuse_inexact(payload);
    END IF;
    RETURN bullwark.add_job(task, queue, payload, size, coalesce(bullwark.seconds('delay', delay::text), 0),
        coalesce(priority, 0), unique_key, attempts, bullwark.seconds('backoff', backoff), NULL, NULL, NULL, NULL);
END $$;

-- The same for a backoff given as a number or an interval. Its arguments are in an order that no positional
-- call matches, so that the two forms are never ambiguous.
CREATE FUNCTION bullwark.enqueue(
    backoff anyelement, payload jsonb, task text, queue text, delay anycompatible DEFAULT NULL::text,
    priority integer DEFAULT 0, unique_key text DEFAULT NULL, attempts integer DEFAULT NULL
) RETURNS uuid LANGUAGE sql AS $$
    SELECT bullwark.enqueue(task, queue, payload, delay::text, priority, unique_key, attempts, backoff::text)
$$;

-- A trigger, so that the follow-up commits with the death whoever causes it: worker, relay, caller or operator.
CREATE FUNCTION bullwark.enqueue_on_dead() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO bullwark.jobs (task, queue, payload, payload_size, parent_id, trace)
    SELECT on_dead, on_dead_queue, NEW.payload, NEW.payload_size, NEW.id, NEW.trace
    FROM (SELECT 1 AS preference, on_dead, on_dead_queue FROM bullwark.tasks WHERE queue = NEW.queue AND task = NEW.task
          UNION ALL SELECT 2, NEW.on_dead, NEW.on_dead_queue) AS declared
    WHERE on_dead IS NOT NULL ORDER BY preference LIMIT 1;
    RETURN NULL;
END $$;

CREATE TRIGGER on_dead AFTER UPDATE OF state ON bullwark.jobs FOR EACH ROW
    WHEN (OLD.state = 'open' AND NEW.state IN ('dead', 'cancelled')) EXECUTE FUNCTION bullwark.enqueue_on_dead();
