/** `code` is one of the gateway's, such as `cell_not_found`. */
export class CellqError extends Error {
  override name = "CellqError";
  /** For `outcome_unknown`: repeat the write with this key to learn its result. */
  idempotency_key?: string;
  /** By which the gateway's logs know the request. */
  request_id?: string;

  constructor(
    readonly code: string,
    message: string,
    readonly status?: number,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export function hasCode(error: unknown, ...codes: string[]): error is CellqError {
  return error instanceof CellqError && codes.includes(error.code);
}

export function isOutage(error: unknown): boolean {
  return hasCode(error, "unavailable", "backlog_full", "outcome_unknown");
}

/** The result, or undefined after an error with one of the codes. */
export async function unless<T>(work: Promise<T>, ...codes: string[]): Promise<T | undefined> {
  try {
    return await work;
  } catch (error) {
    if (hasCode(error, ...codes)) return undefined;
    throw error;
  }
}
