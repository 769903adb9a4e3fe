export { Cell, type Work } from "./cell.js";
export { Client, type FeedOptions, type Job } from "./client.js";
export type { ClientOptions } from "./connection.js";
export { CellqError, hasCode } from "./errors.js";
export type { LockOptions } from "./hold.js";
export type { components, operations, paths } from "./schema.js";
export type { Position, Stream, StreamOptions } from "./stream.js";
export type { CallOptions, CellEvent, CellInfo, Change, Hit, Op, Query, Schemas } from "./types.js";
