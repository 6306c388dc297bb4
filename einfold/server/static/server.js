// Requests to the server, and what to tell the reader when one fails.

import { count } from "./format.js";

const tokenField = document.querySelector("#token input");

export class Failure extends Error {
  /** `mayPass` says whether the same request could succeed later. */
  constructor(title, detail, mayPass) {
    super(detail);
    Object.assign(this, { title, mayPass });
  }
}

/** The answer to one of the page's three questions. It rejects with a `Failure`, or if aborted. */
export async function ask(question, fields, signal) {
  const token = tokenField.value.trim();
  const headers = { "content-type": "application/json" };
  if (/[^!-~]/.test(token)) throw refusal(token); // No server has one, and `fetch` would throw.
  if (token) headers.authorization = `Bearer ${token}`;
  let response, text;
  try {
    const body = JSON.stringify(fields);
    response = await fetch(`inspect/api/${question}`, { method: "POST", headers, body, signal });
    text = await response.text();
  } catch {
    signal.throwIfAborted();
    const detail = "The connection failed or was cut. The server may be down, or restarting.";
    throw new Failure("The server did not answer", detail, true);
  }
  if (response.status === 401) throw refusal(token);
  tokenField.ariaInvalid = null;
  const answer = parsed(text);
  if (response.ok && answer) return answer;
  if (answer?.type?.startsWith?.("urn:einfold:")) {
    const isSlow = answer.limit === "max_search_seconds";
    const title = isSlow ? "The search took too long" : answer.title;
    const detail = answer.limit ? inOwnNotation(answer.detail) : answer.detail;
    throw new Failure(title, detail, isSlow || response.status >= 500);
  }
  const detail =
    `A reply with status ${response.status} came, but not from einfold. ` +
    "A proxy in front of it may be unable to reach it.";
  throw new Failure("The server did not answer", detail, true);
}

function inOwnNotation(message) {
  return message.replace(/\b\d\.\d\de\d+\b/g, (number) => count(Number(number)));
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function refusal(token) {
  tokenField.parentElement.hidden = false;
  tokenField.ariaInvalid = token ? "true" : null;
  if (token) {
    const detail =
      "It is not one of this server's. Give the secret alone, without the owner's name.";
    return new Failure("The token is wrong", detail, false);
  }
  const detail = "Type yours above. It stays in this tab, and is not put in the address.";
  return new Failure("This server needs a token", detail, false);
}

tokenField.value = sessionStorage.getItem("token") ?? "";
tokenField.parentElement.hidden = !tokenField.value;
tokenField.addEventListener("input", () => sessionStorage.setItem("token", tokenField.value));
