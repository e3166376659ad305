// Prints how many jobs a second graphile-worker drains, with its batching on and a task that does nothing.

const { Logger, makeWorkerUtils, runOnce } = require("graphile-worker");

async function main() {
  const jobs = Number(process.env.JOBS);
  const logger = new Logger(() => () => {});
  const utils = await makeWorkerUtils({ logger });
  await utils.migrate();
  await utils.addJobs(Array.from({ length: jobs }, () => ({ identifier: "nothing", payload: {} })));
  await utils.withPgClient((client) => client.query("ANALYZE graphile_worker._private_jobs"));

  const worker = { concurrentJobs: 24, localQueue: { size: 500 }, completeJobBatchDelay: 0 };
  let done = 0;
  const began = performance.now();
  await runOnce({ logger, preset: { worker }, taskList: { nothing: () => void done++ } });
  const seconds = (performance.now() - began) / 1000;
  const left = await utils.withPgClient((client) => client.query("TABLE graphile_worker.jobs"));
  await utils.release();
  if (done !== jobs || left.rowCount > 0) throw new Error(`${done} ran, and ${left.rowCount} are left`);
  console.log(String(jobs / seconds));
}

void main();
