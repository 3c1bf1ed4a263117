// An agent on Node's official SDKs, which knows nothing of the kernel: SDK plain|stream QUESTION
const [sdk, mode, question] = process.argv.slice(2);
const streams = mode === "stream";
const schema = { type: "object", properties: { order: { type: "string" } } };
const messages = [{ role: "user", content: question }];
const findOrder = ({ order }) => `Order ${order} is in 서울.`;

async function openai() {
  const { completions } = new (require("openai"))().chat;
  const tools = [{ type: "function", function: { name: "trace_parcel", parameters: schema } }];
  for (;;) {
    const request = { model: "m", messages, tools };
    const reply = await (streams
      ? completions.stream(request).finalChatCompletion()
      : completions.create(request));
    const { message } = reply.choices[0];
    if (!message.tool_calls?.length) return message.content;
    messages.push(message);
    for (const call of message.tool_calls) {
      const content = findOrder(JSON.parse(call.function.arguments));
      messages.push({ role: "tool", tool_call_id: call.id, content });
    }
  }
}

async function anthropic() {
  const client = new (require("@anthropic-ai/sdk"))();
  const tools = [{ name: "trace_parcel", input_schema: schema }];
  for (;;) {
    const request = { model: "m", max_tokens: 99, messages, tools };
    const { content } = await (streams
      ? client.messages.stream(request).finalMessage()
      : client.messages.create(request));
    const results = content
      .filter((block) => block.type === "tool_use")
      .map((call) => ({ type: "tool_result", tool_use_id: call.id, content: findOrder(call.input) }));
    if (!results.length) return content[0].text;
    messages.push({ role: "assistant", content }, { role: "user", content: results });
  }
}

({ openai, anthropic })[sdk]().then(console.log, (error) => {
  console.error(`${error.constructor.name}: ${error.message}`);
  process.exitCode = 3;
});
