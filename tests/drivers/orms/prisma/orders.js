// Places the orders on standard input with Prisma. It never retries.

import console from "node:console";
import process from "node:process";
import { createInterface } from "node:readline";
import { PrismaPg } from "@prisma/adapter-pg";
import { Prisma, PrismaClient } from "@prisma/client";

const prisma = new PrismaClient({ adapter: new PrismaPg({}) });
const include = process.argv[2] === "include" ? { lines: { orderBy: { item: "asc" } } } : {};

async function place(reference, items) {
  const lines = Array.from({ length: items }, (_, item) => ({ reference, item }));
  const order = await prisma.order.create({
    data: { reference, lines: { create: lines } },
    include,
  });
  return [order, ...(order.lines ?? [])].map((row) => row.id);
}

console.log(Prisma.prismaVersion.client);
for await (const request of createInterface({ input: process.stdin })) {
  try {
    console.log(`placed ${(await place(...request.split(" ").map(Number))).join(",")}`);
  } catch (error) {
    // Prisma has codes of its own, and keeps the server's error inside.
    const cause = (error.meta?.driverAdapterError ?? error).cause;
    const message = cause?.originalMessage ?? error.message;
    console.log(cause?.originalCode ?? "none", message.replace(/\s+/g, " "));
  }
}
await prisma.$disconnect();
