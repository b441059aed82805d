// Numbers and times as text.
"use strict";

const NO_VALUE = "-";
const MIB = 2 ** 20;
const GIB = 2 ** 30;
const TIME_OF_DAY = new Intl.DateTimeFormat(undefined, {timeStyle: "medium", hourCycle: "h23"});
const DAY = new Intl.DateTimeFormat(undefined, {month: "short", day: "numeric"});
const WHOLE_NUMBER = new Intl.NumberFormat("en", {maximumFractionDigits: 0});

function count(number) {
  return WHOLE_NUMBER.format(number);
}

function countOf(number, noun) {
  return number === 1 ? `1 ${noun}` : `${count(number)} ${noun}s`;
}

function seconds(value) {
  return value === null ? NO_VALUE : `${value.toFixed(2)} s`;
}

function speed(value) {
  if (value === null) {
    return NO_VALUE;
  }
  return `${value < 100 ? value.toFixed(1) : count(value)} tokens/s`;
}

function percent(share) {
  return share === null ? NO_VALUE : `${Math.round(100 * share)}%`;
}

function bytes(number) {
  if (number < GIB) {
    return `${(number / MIB).toFixed(0)} MiB`;
  }
  return `${(number / GIB).toFixed(1)} GiB`;
}

// A Unix time on the reader's clock, with its day if that is not today.
function clockTime(unixSeconds) {
  const date = new Date(1000 * unixSeconds);
  if (date.toDateString() === new Date().toDateString()) {
    return TIME_OF_DAY.format(date);
  }
  return `${DAY.format(date)} ${TIME_OF_DAY.format(date)}`;
}
