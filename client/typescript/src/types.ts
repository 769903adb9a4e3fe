/** Types that follow from `schema.ts`, which is generated from the gateway's OpenAPI document. */

import type { components, operations, paths } from "./schema.js";

export type Schemas = components["schemas"];
export type CellEvent = Schemas["Event"];
export type CellInfo = Schemas["Cell"];
export type Change = Schemas["Change"];
export type Op = Schemas["CommitOps"]["ops"][number];
export type Hit = Schemas["HitPage"]["hits"][number];

export type Method = "get" | "post" | "put" | "patch" | "delete";
export type PathFor<M extends Method> = {
  [P in keyof paths]: paths[P] extends Record<M, object> ? P : never;
}[keyof paths];

type JsonIn<T> = T extends { content: { "application/json": infer Json } } ? Json : undefined;
type QueryOf<O> = O extends { parameters: { query?: infer Q } } ? NonNullable<Q> : never;
type BodyOf<O> = O extends { requestBody?: infer B } ? JsonIn<NonNullable<B>> : never;

/** By the id of an operation. */
export type Query<Name extends keyof operations> = QueryOf<operations[Name]>;

export type Answer<O> = O extends { responses: infer R } ? JsonIn<R[keyof R & (200 | 201 | 204)]> : never;

export interface CallOptions {
  signal?: AbortSignal;
  /** Repeats of a write with one key apply once. By default each call has a new one. */
  idempotency_key?: string;
}

export interface Input<O> extends CallOptions {
  path?: O extends { parameters: { path: infer P } } ? P : never;
  query?: QueryOf<O>;
  body?: BodyOf<O>;
  headers?: Record<string, string>;
}
