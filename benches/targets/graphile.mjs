// Prints how many jobs a second graphile-worker drains, with its batching on and a task that does nothing.

import { createRequire } from "node:module";
import { performance } from "node:perf_hooks";
import { cwd, env, stdout } from "node:process";

// Unlike an import, this looks in NODE_PATH.
const { Logger, makeWorkerUtils, runOnce } = createRequire(`${cwd()}/`)("graphile-worker");

const jobs = Number(env.JOBS);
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
stdout.write(`${jobs / seconds}\n`);
