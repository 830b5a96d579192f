"""A callback that sends a run's settings, its metrics and the learned rate to MLflow."""

import mlflow

import lopt


class MLflow(lopt.AbstractCallback):
    meta_every = 10

    def start(self, folder, step):  # step: 0, or where the run resumes
        mlflow.set_tracking_uri("sqlite:///mlflow.db")
        mlflow.start_run()

    def log_settings(self, settings):
        mlflow.log_params(settings)

    def log(self, step, metrics):  # what goes to metrics.jsonl
        mlflow.log_metrics(metrics, step)

    def log_meta(self, step, meta):
        mlflow.log_metric("rate", float(meta.rate), step)

    def close(self):  # called even if the run fails
        mlflow.end_run()


unroll = lopt.InnerTraining(lopt.tasks.Quadratics(dim=10), lopt.ConstantSchedule(20))
trainer = lopt.Trainer(lopt.NRES(unroll, num_tasks=4, window=10))
result = lopt.run(trainer, lopt.LearnableSGD(0.01), steps=20, callbacks=[MLflow()])

logged = mlflow.last_active_run().data
assert logged.params["steps"] == "20" and logged.metrics["rate"] == float(result.meta.rate)
