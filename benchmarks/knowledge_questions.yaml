# Model-labelled questions about 32 short PEPs, each under the number of the PEP that answers it.
# `tuning` chooses the threshold, and `reported` is measured with it. They share no question.
tuning:
  answerable:
    2:
      - What does it take to get a new library shipped with the interpreter?
    228:
      - Why should dividing two whole numbers not give zero?
    239:
      - Is there a plan for exact fractions as a built-in kind of number?
    295:
      - Could leading indentation be removed from triple-quoted text automatically?
    315:
      - Was a loop that runs its body before testing the condition ever considered?
    332:
      - Who suggested merging the two text types and adding a raw binary sequence?
    337:
      - Should bundled modules report through loggers instead of printing?
    379:
      - Can I bind a value to a name in the middle of a condition?
    429:
      - When did version 3.4 reach the end of its support?
    549:
      - How could a module have computed attributes?
    619:
      - Who was in charge of shipping 3.10?
    629:
      - How can an installer tell which features a package index supports?
    719:
      - When did the first beta of 3.13 come out?
    3001:
      - How were outdated bundled libraries cleaned up for the third major version?
    3112:
      - How do I write binary data directly in source code?
    3142:
      - Can a lazy comprehension stop early once a condition fails?
  off_topic:
    - How long should I boil an egg?
    - Who won the football world cup in 1998?
    - What is the tallest mountain in Africa?
    - My landlord will not return my deposit. What can I do?
    - Which plants grow well in the shade?
    - How do I change a flat bicycle tyre?
    - What are the side effects of ibuprofen?
    - Recommend a novel for a long flight.
    - When is the next train to Lyon?
    - How is the interest on a mortgage calculated?
    - Why is the sky blue?
    - I want to cancel my gym membership.
    - What is the release date of the next superhero film?
    - How many players are in a volleyball team?
    - What should I feed a kitten?
    - Which documents do I need to renew a passport?
    - How do I tune a guitar by ear?
    - What is the procedure for appealing a parking fine?
    - Translate good morning into Italian.
    - My parcel arrived damaged and I want a refund.
reported:
  answerable:
    2:
      - Who has to look after a package once it joins the batteries that come with the language?
    20:
      - Which short sayings sum up the philosophy behind the language's design?
      - Is it better to be obvious than clever, and should failures ever go unreported?
    228:
      - Should there be one unified kind of number rather than several unrelated ones as in C?
    229:
      - How could the bundled C extensions get compiled without hand-editing a setup file?
      - Can the build find out by itself where third-party libraries are installed?
    239:
      - Was a type with a numerator and a denominator of unlimited precision ever proposed?
    286:
      - How can memory allocated while converting C function parameters be freed after a failure?
    295:
      - Should whitespace after line breaks be dropped from text literals that span several lines?
    306:
      - Which files must I update after altering the language's syntax?
      - Is there a checklist for modifying the parser?
    315:
      - How do I avoid repeating the setup code both before a loop and inside it?
    321:
      - How can I turn a textual timestamp into a date object?
      - Which common calendar formats, such as those in email headers, should be readable out of the box?
    332:
      - What is wrong with one string type holding both characters and arbitrary binary content?
    336:
      - Could the null object be invoked like a function that does nothing?
      - Why was it refused to let None act as a no-op callback?
    337:
      - How could a daemon silence or redirect the diagnostics of the built-in HTTP server?
    365:
      - Was it proposed to bundle the runtime support for eggs with the interpreter?
      - Which part of setuptools finds dependencies and data files, and might have been shipped separately?
    379:
      - Is there syntax for saving the result of a subexpression where it is first used?
    392:
      - Who managed the 3.2 series, and when was it due?
    429:
      - Who built the Mac installers for 3.4?
    542:
      - Can I define a method directly on an existing object in the def line?
      - How could monkey-patching a class avoid a separate assignment after the function?
    549:
      - Why do properties work only when they are defined on the class, not on the object itself?
    596:
      - What was the timetable for 3.9?
    619:
      - How long will 3.10 get security fixes?
    628:
      - Is there a constant for twice pi?
      - Why is a circle's circumference over its radius the more natural ratio?
    629:
      - What should a client do when a repository's API is newer than it understands?
    693:
      - When did the alphas of 3.12 appear?
    719:
      - What is the support lifetime of 3.13?
    775:
      - Will a compression library become mandatory for compiling the interpreter?
      - Why was WebAssembly exempt from the plan to require deflate support?
    826:
      - When is 3.16 expected to ship?
    3001:
      - What steps were planned for tidying, testing and documenting the bundled libraries?
    3002:
      - What must accompany a change that breaks old code in the move from version 2 to 3?
    3112:
      - What does the b prefix before a quoted string mean?
    3120:
      - Which character set is assumed for a source file that declares none?
      - Can I put accented letters in my program without a coding comment?
    3142:
      - Is there a built-in alternative to takewhile inside a generator?
  off_topic:
    - What is a good recipe for lentil soup?
    - How far away is the Moon?
    - Who painted the ceiling of the Sistine Chapel?
    - My knee hurts after running. Should I see a doctor?
    - What is the exchange rate between the yen and the euro?
    - How do I get a red wine stain out of a carpet?
    - What time does the museum open on Sundays?
    - Why did the Roman Empire fall?
    - Book me a table for four tonight.
    - How often should I change the oil in my car?
    - What are the rules of chess castling?
    - Will it rain in Dublin tomorrow?
    - How do bees make honey?
    - I forgot the PIN of my bank card.
    - What is the best way to learn to swim as an adult?
    - Which vaccines do I need for a trip to Peru?
    - How do I write a wedding speech?
    - What causes inflation?
    - Where can I buy cheap concert tickets?
    - How much sleep does a toddler need?
    - What is the schedule for rubbish collection this week?
    - How do I fix a dripping tap?
    - Who is the president of Brazil?
    - Can I bring a dog on the ferry?
    - What is the difference between a violin and a viola?
    - How do I ask my manager for a raise?
    - Is coffee bad for the heart?
    - How are volcanoes formed?
    - My order has not been delivered yet.
    - What should I wear to a job interview?
  # On the corpus's own subject, but answered nowhere in it. A threshold is weakest here.
  unanswered:
    - How do I merge two pandas data frames?
    - How do I cancel an asyncio task?
    - What does the borrow checker do in Rust?
    - How do I undo my last git commit?
    - How do I add a Django migration?
    - What is the global interpreter lock?
    - How do I centre a div with CSS?
    - How do I write a left join in SQL?
    - How do I restart a Kubernetes pod?
    - How do I plot a histogram with matplotlib?
